# Whatever a preset leaves out takes its default from schema.py.
defaults:
  - preset: malaria
  - _self_

# Off in the schema, so that a plan from before these settings asks for nothing new.
drift: true
unfamiliar: true
train:
  rare_classes: true
heads:
  rounds_at_once: 4
fusion:
  prefer_single: true
patients:
  specificity: 0.95
