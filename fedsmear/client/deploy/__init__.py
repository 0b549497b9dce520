"""A real lab: its folder, its data, approvals, and its connection to the SuperLink."""
