"""The original's `iteration_reports.tfrecord`, which generators need in order to be replayed."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from torchport.adanet.reports import MaterializedReport, Scalar
from torchport_compat.errors import CheckpointError
from torchport_compat.messages import declare
from torchport_compat.records import RecordError, RecordFile

_IterationReport = declare(
    {  # adanet/core/report.proto
        "Value": {
            1: "string text",
            2: "float real",
            3: "int32 whole",
            4: "bool flag",
            5: "bytes data",
        },
        "Entry": {1: "string key", 2: "Value value"},
        "SubnetworkReport": {
            1: "repeated Entry hparams",
            2: "repeated Entry attributes",
            3: "repeated Entry metrics",
            4: "bool included_in_final_ensemble",
            5: "string name",
        },
        "IterationReport": {1: "int32 iteration_number", 2: "repeated SubnetworkReport reports"},
    }
)["IterationReport"]
_BINARY_METRIC = "architecture/adanet/ensembles"  # a serialized summary


def read_tf_reports(folder: Path) -> dict[int, tuple[MaterializedReport, ...]]:
    """The reports of each iteration."""
    path = folder / "iteration_reports.tfrecord"
    try:
        reports = {}
        for record in map(_IterationReport.FromString, RecordFile(path)):
            number = record.iteration_number
            reports[number] = tuple(_report(number, each) for each in record.reports)
        return reports
    except (RecordError, DecodeError, LookupError, TypeError, ValueError) as error:
        problem = error if isinstance(error, RecordError) else f"{path} is malformed: {error}."
        raise CheckpointError(
            f"Cannot read the search's reports. {problem} Set report_dir to the folder that holds "
            "them, or leave out report_materializer if the run had none."
        ) from error


def _report(number: int, report: Any) -> MaterializedReport:
    hparams, attributes, metrics = (
        {entry.key: _scalar(entry.value) for entry in entries}
        for entries in (report.hparams, report.attributes, report.metrics)
    )
    metrics.pop(_BINARY_METRIC, None)
    included = report.included_in_final_ensemble
    return MaterializedReport(number, report.name, hparams, attributes, metrics, included)


def _scalar(message: Any) -> Scalar:
    ((_, value),) = message.ListFields()
    return value.decode("utf-8", "backslashreplace") if isinstance(value, bytes) else value
