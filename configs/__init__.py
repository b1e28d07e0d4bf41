"""The shipped recipes. Installed as areal_bus_configs."""
