"""What the checks of whole recipes ask of the ONNX file that they end with."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch

from torchport.export import ExportReport

INTEGER_KERNELS = ("QLinearConv", "QGemm", "ConvInteger", "MatMulInteger", "MatMulIntegerToFloat")


def judge(
    report: ExportReport,
    inputs: dict[str, torch.Tensor],
    logits: torch.Tensor,
    labels: torch.Tensor,
    *,
    zeros: int,
    accuracy: float,
) -> int:
    """Print how the file does against torch's `logits`, and return an exit status.

    Args:
        zeros: How many weights the recipe has pruned.
        accuracy: The least that will do.
    """
    options, optimized = onnxruntime.SessionOptions(), report.path.with_suffix(".optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimized)
    onnxruntime.InferenceSession(report.path, options)
    kernels = sum(node.op_type in INTEGER_KERNELS for node in onnx.load(optimized).graph.node)
    session = onnxruntime.InferenceSession(report.path)
    served = session.run(None, {name: x.numpy() for name, x in inputs.items()})[0].argmax(1)
    stored = _int8_weights(report.path)
    findings = [
        ("accuracy in torch", (logits.argmax(1) == labels).float().mean().item(), accuracy),
        ("accuracy in ONNX Runtime", np.mean(served == labels.numpy()), accuracy),
        ("predictions that agree", np.mean(served == logits.argmax(1).numpy()), 0.98),
        ("share of the file that is int8 weights", stored.size / report.path.stat().st_size, 0.6),
        ("zeros among them", np.sum(stored == 0), zeros),
        ("integer kernels", kernels, 0.8 * report.quantized),
    ]
    print(report)
    for name, found, least in findings:
        print(f"  {'ok ' if found >= least else 'BAD'} {name}: {found:g} (at least {least:g})")
    return int(any(found < least for _, found, least in findings))


def _int8_weights(path: Path) -> np.ndarray:
    arrays = map(onnx.numpy_helper.to_array, onnx.load(path).graph.initializer)
    return np.concatenate([[], *(a.ravel() for a in arrays if a.dtype == np.int8 and a.ndim > 1)])
