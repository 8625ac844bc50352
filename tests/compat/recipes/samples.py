"""Recipes that several tests start from."""

from tests.recipes.helpers import modifier, pruner, recipe

PLAIN = """\
modifiers:
  - !EpochRangeModifier
    start_epoch: 0.0
    end_epoch: 10.0
  - !SetLearningRateModifier
    learning_rate: 0.001
"""


VARIABLES = """\
end: eval(epochs * fraction)
epochs: &epochs 10
also: *epochs
fraction: 0.5
shape: [1, 4]
common: &common {init_sparsity: 0, final_sparsity: 0.5, start_epoch: 0, update_frequency: 1}
modifiers:
  - !EpochRangeModifier
    end_epoch: *epochs
  - !GMPruningModifier
    <<: *common
    params: [fc.weight]
    end_epoch: eval(end)
    mask_type: eval(shape)
"""


EVERY_KIND = recipe(
    modifier("EpochRange", start_epoch=0, end_epoch=9),
    modifier("SetLearningRate", start_epoch=1, learning_rate="1e-5", param_groups=[0]),
    *(
        modifier("LearningRate", start_epoch=2, init_lr=0.1, lr_class=name, lr_kwargs=arguments)
        for name, arguments in {
            "StepLR": {"step_size": 2, "gamma": 0.5},
            "MultiStepLR": {"milestones": [3, 4], "gamma": 0.5},
            "ExponentialLR": {"gamma": 0.5},
            "CosineAnnealingWarmRestarts": {"lr_min": 0, "cycle_epochs": 2},
        }.items()
    ),
    modifier("LearningRateFunction", lr_func="cyclic_linear", init_lr=0, final_lr=1, end_epoch=3),
    modifier("SetWeightDecay", weight_decay=0.01, constant_logging=False),
    modifier("TrainableParams", params="__ALL__", trainable=False, end_epoch=1),
    modifier("ConstantPruning", params=["a"], end_epoch=-1),
    pruner(["b", "re:c.*"], mask_type=[1, 4]),
    pruner(["d"], "MagnitudePruning", mask_type="channel", leave_enabled=False),
    pruner(["é"], "GlobalMagnitudePruning", update_frequency=-1),
)
