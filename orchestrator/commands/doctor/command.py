"""`pdrun doctor`: every check that a run of this config would meet, and those that it would meet too late."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from engines.adapter import with_flags_read
from engines.plurals import counted
from engines.problems import BadInput, refuse_if_any
from orchestrator import display, exit_status
from orchestrator.commands.common import read_command_line
from orchestrator.commands.doctor.findings import FAILED, NOTE, OK, WARNING, Finding
from orchestrator.commands.doctor.machine import fabric_findings, gpu_findings, limit_findings
from orchestrator.commands.doctor.measurement import Unmeasured, measure
from orchestrator.commands.doctor.profile import save_profile
from orchestrator.commands.doctor.software import engine_findings, model_findings, needs_of
from orchestrator.config.checks import config_problems
from orchestrator.config.compose import Composer
from orchestrator.config.hardware_file import name_problems
from orchestrator.config.schema import Config
from orchestrator.facts.gpus import Gpu
from orchestrator.interrupts import Interrupts
from orchestrator.preflight.checks import preflight
from orchestrator.slurm.checks import cluster_problems

_STYLES = {OK: "green", NOTE: "dim", WARNING: "yellow", FAILED: "bold red"}


def doctor(argv: list[str], interrupts: Interrupts) -> int:
    line = read_command_line(argv, "doctor checks one config.")
    [request] = line.requests
    name = request.config.doctor.name
    bad_name = () if name is None else name_problems("doctor.name", name, "measured")
    refuse_if_any([*config_problems(request.config), *bad_name])
    config = replace(
        with_flags_read(request.config),
        dry_run=False,
        launcher=replace(request.config.launcher, gpu_wait_s=0),
    )

    shown: list[Finding] = []
    for title, findings in _sections(line.composer, config, line.gpus, request.notes):
        display.heading(title)
        for finding in _guarded(findings):
            if finding.outcome == FAILED and finding in shown:  # preflight repeats what earlier checks found
                finding = Finding(NOTE, f"Refused for {finding.text.partition(': ')[0]}, as above.")
            _show(finding)
            shown.append(finding)
    failures, warnings = (sum(finding.outcome == outcome for finding in shown) for outcome in (FAILED, WARNING))
    verdict = f"{counted(failures, 'check')} failed" if failures else "All is well"
    display.heading(f"{verdict}, with {counted(warnings, 'warning')}." if warnings else f"{verdict}.")
    return exit_status.FAILED if failures else exit_status.DONE


def _sections(
    composer: Composer, config: Config, gpus: list[Gpu], notes: list[str]
) -> Iterator[tuple[str, Iterable[Finding]]]:
    """Each is checked as it is shown."""
    needs = None if config.endpoint else needs_of(config.engine)
    real = bool(needs and not needs.simulated)
    if not config.endpoint:
        yield "Engines", engine_findings(composer, config)
        yield (
            "GPUs",
            chain(gpu_findings(gpus), fabric_findings(config.hardware, config.launcher.on_slurm) if real else ()),
        )
        yield "Model", model_findings(config)
    yield "Limits", limit_findings(real, real and config.topology.disaggregated and not config.hardware.is_cpu)
    if config.launcher.on_slurm:
        yield "Slurm", _slurm_findings(config)
    yield "This run", _run_findings(config, gpus, notes)
    if config.doctor.measure and not config.endpoint:
        yield "Hardware", _hardware_findings(composer, config, gpus)


def _slurm_findings(config: Config) -> Iterator[Finding]:
    """Sized as for a dry run, so that a missing engine does not hide a wrong partition."""
    job = preflight(replace(config, dry_run=True), [], serve=False, found=[])
    refuse_if_any(cluster_problems(replace(job, config=replace(job.config, dry_run=False))))
    wanted, launcher = job.allocation, config.launcher
    assert wanted
    if wanted.job_id:
        yield Finding(OK, f"The run would use your allocation, job {wanted.job_id}.")
        return
    size = counted(wanted.nodes, "node") + (f" with {wanted.gpus} GPUs each" if wanted.gpus else "")
    partition = f"partition {launcher.partition}" if launcher.partition else "the default partition"
    account = f"account {launcher.account}" if launcher.account else "your default account"
    yield Finding(OK, f"sbatch would take {size}, in {partition} and for {account}.")


def _run_findings(config: Config, gpus: list[Gpu], notes: list[str]) -> Iterator[Finding]:
    yield from (Finding(NOTE, note) for note in notes)
    job = preflight(config, gpus, serve=False, found=[])
    yield from (Finding(WARNING, warning) for warning in job.warnings)
    if job.endpoint:
        yield Finding(OK, f"{job.endpoint.url} answers, and serves {job.endpoint.model}.")
    else:
        yield Finding(OK, f"{display.deployment(job)}{' (simulated)' * job.simulated} passes preflight.")


def _hardware_findings(composer: Composer, config: Config, gpus: list[Gpu]) -> Iterator[Finding]:
    if config.launcher.on_slurm:
        fix = "run it on one, with launcher=local: srun --gpus=2 pdrun doctor"
        yield Finding(NOTE, "Not measured: this is not one of the nodes that would serve.", fix)
        return
    try:
        measurement = measure(config, gpus)
    except Unmeasured as reason:
        yield reason.finding
        return
    yield from measurement.findings()
    yield save_profile(measurement, config.doctor, composer)


def _guarded(findings: Iterable[Finding]) -> Iterator[Finding]:
    """What would refuse a run fails a check, and the other checks go on."""
    try:
        yield from findings
    except BadInput as error:
        yield from (Finding(FAILED, f"{problem.key}: {problem.cause}", problem.fix) for problem in error.problems)


def _show(finding: Finding) -> None:
    display.console().print(f"  {finding.outcome:<9}", style=_STYLES[finding.outcome], end="")
    display.say(finding.text)
    if finding.fix:
        display.say(f"{'':11}Fix: {finding.fix}")
