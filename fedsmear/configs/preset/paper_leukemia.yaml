# @package _global_
# The leukaemia paper's pipeline at full size: Xception fine-tuned whole, then XGBoost. It wants a GPU.
backbones: [Xception]
heads:
  kinds: [xgboost]
  only: true
data:
  validation_share: 0.15
  test_share: 0.15
image:
  size: 299
  colour: plain
  crop: true
train:
  rounds: 30
  local_epochs: 1
  lr: 1e-4
  balance: true
