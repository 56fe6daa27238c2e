"""`paceline demo`: one ordinary script, trained as written and under `paceline run`."""
