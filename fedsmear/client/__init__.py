"""A lab: its data, its tasks and the gate through which every answer leaves."""
