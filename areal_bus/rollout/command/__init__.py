"""`rollout.command`: a workflow that runs the user's agent as a process of its own.

workflow.py   one run for each answer, and its grading
variables.py  its environment variables
limits.py     its limits on time and calls
scratch.py    its scratch folder
"""
