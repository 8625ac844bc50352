"""AdaNet: grow an ensemble of subnetworks, one iteration at a time.

As in the original, the parts of a search space are in `subnetwork`, and the ensemblers and
strategies are in `ensemble`.
"""

from torchport.adanet import ensemble, simple_dnn, subnetwork
from torchport.adanet.auto_ensemble import AutoEnsembleEstimator
from torchport.adanet.ensemble import (
    AllStrategy,
    ComplexityRegularizedEnsembler,
    Ensemble,
    GrowStrategy,
    MeanEnsembler,
    MixtureWeightType,
    SoloStrategy,
)
from torchport.adanet.estimator import Estimator
from torchport.adanet.iteration import Iteration
from torchport.adanet.reports import MaterializedReport, Report, ReportMaterializer
from torchport.adanet.search import Search
from torchport.adanet.selection import Evaluator
from torchport.adanet.subnetwork import Builder, Generator, SimpleGenerator, Subnetwork
from torchport.adanet.tpu import TPUEstimator
from torchport.heads import (
    BinaryClassHead,
    Head,
    MultiClassHead,
    MultiHead,
    MultiLabelHead,
    RegressionHead,
)

__all__ = [
    "AllStrategy",
    "AutoEnsembleEstimator",
    "BinaryClassHead",
    "Builder",
    "ComplexityRegularizedEnsembler",
    "Ensemble",
    "Estimator",
    "Evaluator",
    "Generator",
    "GrowStrategy",
    "Head",
    "Iteration",
    "MaterializedReport",
    "MeanEnsembler",
    "MixtureWeightType",
    "MultiClassHead",
    "MultiHead",
    "MultiLabelHead",
    "RegressionHead",
    "Report",
    "ReportMaterializer",
    "Search",
    "SimpleGenerator",
    "SoloStrategy",
    "Subnetwork",
    "TPUEstimator",
    "ensemble",
    "simple_dnn",
    "subnetwork",
]
