"""Sources of tasks other than files.

Each file NAME.py in this folder serves `data.train: NAME:anything`. It defines `rows(name, held_out)`, which
gets the text after the colon and whether the set is for evaluation. It yields a dict of columns for each
task: finitely many, and the same ones at every call. The columns mean what they would in a file.
Only workflow.py also gets the value of `rollout.workflow`.
"""
