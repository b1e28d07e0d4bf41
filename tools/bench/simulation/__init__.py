"""A discrete-event simulation of clusters, around the real schedule."""
