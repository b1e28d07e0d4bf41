"""Starting a run's processes and keeping them alive: on this machine, in tmux or under SLURM."""
