"""What `paceline plan` measures beyond what the doctor does.

Once a phase has been profiled, `census` spends three more of its steps on a `survey` of its calls
and gradients and on `weighing` its tensors. When the script has exited, `trials` repeats the calls
at other batch sizes, in `quarantine`. Only `record` may be imported without torch.
"""
