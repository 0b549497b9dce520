# @package _global_
# The default: any smear task, at hospitals that differ. The census chooses a recipe, and how long a round is.
# What stands outside the recipes is the first one's, and is what images are first read for.
backbones: [{name: convnext_tiny.fb_in22k_ft_in1k, stride: 16, blocks: 3, frozen: 4}]
image: {size: 64, colour: faint, views: [1, 1, 1, 1]}
train:
  rounds: 20
  round_images: 1920
  local_epochs: 0.05
  min_steps: 2
  batch_size: 64
  lr: 2e-4
  head_lr_scale: 10
  weight_decay: 0
  warmup: 0.1
  patience: null
  keep: last
  label_smoothing: 0.1
  equal_labs: true
  equal_classes: true
  validation_images: 600
augment: {affine: 0.2, colour: 0.25, zoom: [0.6, 1.25], blur: 1, noise: 0, erasing: 0}
recipes:
  # Small and pale, as red cells are: what matters is a faint speck.
  - name: faint
    most_side: 192
    most_contrast: 0.5
  # With a nucleus, or many cells.
  - name: dense
    changes:
      backbones: [{name: convnext_tiny.fb_in22k_ft_in1k, stride: 16, blocks: 5, frozen: 4}]
      image: {size: 96, colour: dense, views: [1, 0.7, 0.7, 0.55]}
      train: {round_images: 960, batch_size: 32, lr: 7e-4}
      augment: {colour: 0.2, zoom: [0.45, 1.3]}
