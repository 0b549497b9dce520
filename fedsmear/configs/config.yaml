# Whatever a preset leaves out takes its default from schema.py.
defaults:
  - preset: malaria
  - _self_
