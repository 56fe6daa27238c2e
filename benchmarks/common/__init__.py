"""Plumbing shared by the workload scripts. Like them, it never imports Paceline."""
