"""A model as users hold it: its graphs by role, the files beside them, ports, state and task."""
