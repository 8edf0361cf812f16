"""What every run checks of the script's own loop. Each check judges an outcome, and stops with the lines to write.

| File | Rule |
| set_up.py | a checkpoint holds all that training uses |
| step.py | a step is one optimiser step on the whole batch |
| scores.py | a score is that of the saved weights, on each example once |
"""
