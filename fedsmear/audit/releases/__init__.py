"""Every noised release of a plan, measured on the wire: its sensitivity, its noise, its draws and their epsilon.

Nothing here names a release. The questions are those that a real coordinator asks in a rehearsal of the study.
"""
