"""The processes of a run. Installed as areal_bus_roles."""
