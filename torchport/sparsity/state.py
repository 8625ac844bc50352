"""What a recipe must remember of a run, and where it finds that when training starts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from torch import Tensor

from torchport.sparsity.masks import Masks
from torchport.sparsity.names import ParameterNames
from torchport_compat.errors import CheckpointError, ConfigError

FORMAT_VERSION = 1
STATE_KEY = "RecipeCallback"  # of the masks, among a checkpoint's callbacks


@dataclass
class MaskState:
    """The step and the masks, and for a run that began in TensorFlow its names and layouts.

    Attributes:
        gradients: What each M-FAC pruner has gathered for its next update.
    """

    step: int = 0
    masks: Masks = field(default_factory=Masks)
    tf_names: Mapping[str, Any] = field(default_factory=dict)
    transforms: Mapping[str, Any] = field(default_factory=dict)
    gradients: dict[str, list[Tensor]] = field(default_factory=dict)

    @classmethod
    def from_tensorflow(cls, carried: Mapping[str, Any], names: ParameterNames, step: int) -> Self:
        """Take over `LoadReport.carried()`, whose names may be those of a part of the network."""
        ours = names.locate({*carried["masks"], *carried["transforms"]})
        if missing := [name for name in carried["masks"] if name not in ours]:
            raise ConfigError(
                f"The TensorFlow run has a mask for {missing[0]!r}, which this module does not "
                "have. Load the checkpoint into the network that is being trained."
            )
        transforms = {ours[n]: steps for n, steps in carried["transforms"].items() if n in ours}
        state = cls(step, tf_names=names.tf_names, transforms=transforms)
        for name, mask in carried["masks"].items():
            kept = mask.cpu().bool()
            state.masks.pruned[ours[name]] = ~kept
            # Drift belongs with the momentum that made it, which a warm start leaves behind.
            if 0 < step == carried["global_step"] and name in carried["unmasked"]:
                state.masks.drift[ours[name]] = carried["unmasked"][name].cpu().masked_fill(kept, 0)
        return state

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`."""
        if stored["format_version"] > FORMAT_VERSION:
            raise CheckpointError("A newer torchport saved these masks. Upgrade torchport.")
        origin = stored["origin"]
        state = cls(stored["step"], tf_names=origin["names"], transforms=origin["transforms"])
        state.masks.load_state_dict(stored)
        state.gradients = {key: list(rows) for key, rows in stored.get("gradients", {}).items()}
        return state

    def to_dict(self) -> dict[str, Any]:
        """Plain values and tensors, which `torch.load` reads with `weights_only`."""
        gradients = {key: list(rows) for key, rows in self.gradients.items() if rows}
        return {
            **({"gradients": gradients} if gradients else {}),
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "origin": {"names": self.tf_names, "transforms": self.transforms},
            **self.masks.state_dict(),
        }
