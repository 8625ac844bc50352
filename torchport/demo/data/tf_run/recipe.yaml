modifiers:
  - !EpochRangeModifier
    start_epoch: 0.0
    end_epoch: 10.0
  - !LearningRateModifier
    start_epoch: 0.0
    lr_class: MultiStepLR
    lr_kwargs: {milestones: [7, 9], gamma: 0.3}
    init_lr: 0.05
  - !GMPruningModifier
    params: ["net/conv2/kernel", "net/logits/kernel"]
    init_sparsity: 0.1
    final_sparsity: 0.75
    start_epoch: 1.0
    end_epoch: 8.0
    update_frequency: 0.5
