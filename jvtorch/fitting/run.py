"""From frames to a result: the one path that every fit and refit takes."""

import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from jvtorch.data.composite import AnyCohort, AnyEncoding
from jvtorch.density.posterior import Density
from jvtorch.density.renewed import PointsPosterior, posterior_of
from jvtorch.fitting.card import on_working_device, require_agreement
from jvtorch.fitting.compiling import Choice, as_option, asked_for, settle_compiling, settle_surround
from jvtorch.fitting.composite import AnyBlueprint, CompositeBlueprint
from jvtorch.fitting.hazard_nodes import settle_nodes
from jvtorch.fitting.keeper import Checkpoint, Keeper, State
from jvtorch.fitting.options import Options
from jvtorch.fitting.preparing import AnyIntegrator, prepare
from jvtorch.fitting.result import DataUsed, Result, RunRecord
from jvtorch.fitting.wald import Maximum, describe_maximum
from jvtorch.inference.importance import draw_approximation
from jvtorch.inference.maximum import QUADRATURE_MARGIN, MaximumState, nearby, run_maximum
from jvtorch.inference.mode import Mode, find_mode, find_modes, head_start
from jvtorch.inference.sampler import SamplerState, run_sampler, start_sampler
from jvtorch.inference.svi import STAGE_STEPS, VariationalState, run_svi, start_svi
from jvtorch.joint.composite import Joint
from jvtorch.runtime.devices import isolated
from jvtorch.runtime.tensors import to_device

type Start = tuple[AnyBlueprint, AnyIntegrator, Checkpoint | Tensor]
LEAST_CHAINS, MOST_CHAINS = 8, 64
CHEAP_CHAIN_POINTS = 16_000  # up to here, twice the chains take under 1.5 times as long on a CPU
SVI_DRAWS, ML_DRAWS = 3000, 4096


@isolated()
def fit_cohort(
    encoding: AnyEncoding, cohort: Any, keeper: Keeper, prior_width: float = 1.0
) -> tuple[Result, AnyCohort]:
    """Start or resume a run, by the keeper's options. A `prior_width` is for runs that are not kept."""

    def run(device: torch.device) -> tuple[Result, AnyCohort]:
        begin: Callable[[], Start]
        if saved := keeper.load(encoding.model, cohort.tables.fingerprint(), device):
            frozen: Any = saved.blueprint.encoding.cohort(cohort.tables)
            begin = partial(_frozen_start, saved.blueprint, frozen, saved.rule.by_points, saved)
            return _run(begin, frozen, keeper, device), frozen
        begin = partial(prepare, encoding, cohort, keeper.options.points is not None, keeper.options.method == "ml")
        return _run(begin, cohort, keeper, device, prior_width), cohort

    with keeper.locked():
        return on_working_device(keeper.options.device, run)


@isolated()
def fit_frozen(blueprint: AnyBlueprint, cohort: Any, options: Options) -> Result:
    """Fit a cohort under the units, knots and priors of another."""
    begin = partial(_frozen_start, blueprint, cohort, options.points is not None, blueprint.joint.start())
    return on_working_device(options.device, partial(_run, begin, cohort, Keeper(options)))


def _frozen_start(blueprint: AnyBlueprint, cohort: Any, by_points: bool, origin: Checkpoint | Tensor) -> Start:
    return blueprint, blueprint.integrator(cohort, by_points=by_points), origin


def _run(
    begin: Callable[[], Start],
    cohort: Any,
    keeper: Keeper,
    device: torch.device,
    prior_width: float = 1.0,
    choice: Choice | None = None,
) -> Result:
    """Run from a checkpoint, or afresh from a position near the mode."""
    blueprint, integrator, origin = begin()  # made here, so that no caller keeps a large integrator alive
    options, data = keeper.options, DataUsed.count(blueprint.encoding, cohort, integrator.floored)
    announce = partial(tqdm.write, file=sys.stderr) if options.progress else lambda message: None
    prior = blueprint.prior().widened(prior_width)  # checked even where it plays no part
    is_undecided = options.compile is None and choice is None and not isinstance(origin, Checkpoint)
    choice = Choice(origin.compile_from) if isinstance(origin, Checkpoint) else choice or asked_for(options)
    settings = {"compile_from": choice.compile_from, "announce": announce, "shared": True}
    posterior = posterior_of(integrator, None if options.method == "ml" else prior, device, **settings)
    start = blueprint.joint.start() if isinstance(origin, Checkpoint) else origin
    if is_undecided:
        choice = settle_compiling(posterior, start.to(device), options.method)
    if options.device == "auto" and device.type == "cuda":
        require_agreement(blueprint, cohort, start, device, posterior.likelihood.rule.by_points)
    generator = torch.Generator(device)
    if isinstance(origin, Checkpoint):
        seed, modes, state = origin.seed, origin.modes, origin.state
        _restore(origin, posterior, generator)
        announce(f"Resuming from {options.checkpoint}.")
    else:
        seed = secrets.randbits(32) if options.seed is None else options.seed
        found = _search(posterior, origin.to(device), options, seed)
        if (
            isinstance(blueprint, CompositeBlueprint)
            and blueprint.hazard_error is None
            and blueprint.encoding.model.competing
        ):
            near = to_device(
                posterior.joint.constrain(nearby(posterior, found[0].approximation))[0], torch.device("cpu")
            )
            coarse, blueprint = blueprint, settle_nodes(blueprint, cohort, near, options.method == "ml")
            if (blueprint.hazard_nodes, blueprint.hazard_shape) != (coarse.hazard_nodes, coarse.hazard_shape):
                del integrator, posterior
                begin = partial(_frozen_start, blueprint, cohort, True, found[0].approximation.centre)
                return _run(begin, cohort, keeper, device, prior_width, choice)
        modes, state = len(found), _first_state(posterior, found, options, generator.manual_seed(seed))
    if isinstance(state, SamplerState):
        position = state.point.position
        if not posterior.likelihood.compiled and not options.chains:  # a later, compiled run may take more
            position = position.repeat(2, 1)[: _default_chains(posterior, compiled=True)]
        settle_surround(posterior, position, choice.is_open)

    run = _Run(blueprint, data, cohort, posterior, generator, options, seed, modes, state)
    title, pause = f"{options.method.upper()} on {device}", 0.2 if sys.stderr.isatty() else 2
    with tqdm(desc=title, disable=not options.progress, unit=" steps", dynamic_ncols=True, mininterval=pause) as bar:
        return run.finish(partial(keeper.drive, snapshot=run.snapshot), bar)


def _search(posterior: Density, position: Tensor, options: Options, seed: int) -> list[Mode]:
    """The modes, the heaviest first."""
    if isinstance(posterior, PointsPosterior):
        posterior.state.seed, posterior.state.is_pinned = seed, options.points is not None
        posterior.likelihood.use_rule(
            posterior.likelihood.rule._replace(nodes=options.points or posterior.likelihood.rule.nodes)
        )
    if options.method == "ml":
        return [find_mode(posterior, head_start(posterior, position))]
    return find_modes(posterior, position)


def _first_state(posterior: Density, modes: list[Mode], options: Options, generator: torch.Generator) -> State:
    if isinstance(posterior, PointsPosterior) and options.method != "hmc":
        posterior.refine(nearby(posterior, modes[0].approximation), QUADRATURE_MARGIN if options.method == "ml" else 1)
        modes[0] = find_mode(posterior, *modes[0].approximation)
    if options.method == "ml":
        return MaximumState(modes[0].approximation)
    if options.method == "svi":
        return start_svi(posterior, modes[0].approximation, generator)
    return start_sampler(
        posterior, modes, options.chains or _default_chains(posterior, posterior.likelihood.compiled), generator
    )


@dataclass(frozen=True)
class _Run:
    """A run that has started."""

    blueprint: AnyBlueprint
    data: DataUsed
    cohort: Any  # of the blueprint's kind
    posterior: Density
    generator: torch.Generator
    options: Options
    seed: int
    modes: int
    state: State

    def _common(self) -> dict[str, Any]:
        quadrature = {"rule": self.posterior.likelihood.rule, "quadrature_error": self.posterior.likelihood.error}
        return quadrature | {"method": self.options.method, "seed": self.seed, "modes": self.modes}

    def snapshot(self) -> Checkpoint:
        return Checkpoint(
            self.blueprint,
            self.data.fingerprint,
            device=self.posterior.device.type,
            generator=self.generator.get_state(),
            compile_from=self.posterior.likelihood.compile_from,
            state=self.state,
            points=self.posterior.snapshot() if isinstance(self.posterior, PointsPosterior) else None,
            **self._common(),
        )

    def _record(self, **details: Any) -> RunRecord:
        likelihood, details = self.posterior.likelihood, details | {"options": self._repeating()}
        return RunRecord(device=str(self.posterior.device), compiled=likelihood.compiled, **self._common(), **details)

    def _repeating(self) -> dict[str, Any]:
        """The options that give these draws again, whatever is cached."""
        posterior, names = self.posterior, ("draws", "max_draws", "points")
        found: dict[str, Any] = {"method": self.options.method, "seed": self.seed}
        if isinstance(self.state, SamplerState):
            found["chains"] = len(self.state.point.position)
        found |= {name: given for name in names if (given := getattr(self.options, name)) != getattr(Options, name)}
        compiled = posterior.likelihood.compiled and as_option(posterior.likelihood.compile_from)
        return found | {"device": str(posterior.device), "compile": compiled}

    def _result(
        self, draws: Tensor, statistics: dict[str, Tensor], record: RunRecord, maximum: Maximum | None = None
    ) -> Result:
        spread = self.blueprint.spread(self.cohort, self.blueprint.joint.restore(draws.flatten(0, 1)))
        return Result(self.blueprint, draws, statistics, self.data, record, spread, maximum)

    def finish(self, drive: Callable[..., None], bar: tqdm) -> Result:
        blueprint, posterior, state, draws = self.blueprint, self.posterior, self.state, self.options.draws
        if isinstance(state, MaximumState):
            drive(run_maximum(posterior, state), show=bar.update)
            maximum, values = describe_maximum(posterior, state.approximation, blueprint.parameters, draws or ML_DRAWS)
            record = self._record(warmup=state.rounds, settled=state.settled)
            return self._result(values[None], {}, record, maximum)
        report = partial(_report, posterior.joint)
        if isinstance(state, VariationalState):
            drive(run_svi(posterior, state, self.generator), show=partial(bar.update, STAGE_STEPS))
            position, pareto_k = draw_approximation(posterior, state.transport, draws or SVI_DRAWS, self.generator)
            record = self._record(warmup=state.stages * STAGE_STEPS, settled=state.settled, pareto_k=pareto_k)
            return self._result(torch.from_numpy(report(position[None])), {}, record)
        steps = run_sampler(posterior, state, self.generator, report, draws, self.options.max_draws)
        drive(steps, show=_show_sampler(bar, state))
        position, statistics = state.kept()
        statistics = {name: each.cpu() for name, each in statistics.items()}
        record = self._record(warmup=state.warmup_iterations)
        return self._result(torch.from_numpy(report(position)), statistics, record)


def _default_chains(posterior: Density, compiled: bool) -> int:
    """More than the least where they are cheap, since much of a small cohort's gradient is a fixed cost."""
    points = posterior.likelihood.points
    if posterior.device.type == "cpu":
        return 2 * LEAST_CHAINS if compiled and points <= CHEAP_CHAIN_POINTS else LEAST_CHAINS
    fitting = posterior.likelihood.chunks.call_nodes // (4 * points)
    return min(MOST_CHAINS, max(LEAST_CHAINS, fitting // LEAST_CHAINS * LEAST_CHAINS))


def _restore(saved: Checkpoint, posterior: Density, generator: torch.Generator) -> None:
    posterior.likelihood.error = saved.quadrature_error
    posterior.likelihood.use_rule(saved.rule)
    if isinstance(posterior, PointsPosterior) and saved.points:
        posterior.restore(saved.points)
    if saved.device == generator.device.type:
        generator.set_state(saved.generator)
    else:  # another kind of generator, seeded so as not to repeat the stream so far
        generator.manual_seed(int(np.random.SeedSequence(saved.generator.tolist()).generate_state(1)[0]))


def _report(joint: Joint, position: Tensor) -> np.ndarray:
    """Positions (chains, draws, dimension) as parameters in the user's units."""
    return joint.report(joint.constrain(position.flatten(0, 1))[0]).view(position.shape).cpu().numpy()


def _show_sampler(bar: tqdm, state: SamplerState) -> Callable[[], None]:
    def show() -> None:
        if bar.disable:
            return
        phase = f"HMC on {state.point.position.device}, {'warm-up' if state.warming_up else 'sampling'}"
        done = state.warmup_iterations if state.warming_up else len(state.records)
        if not bar.desc.startswith(phase):
            bar.set_description_str(phase, refresh=False)
            bar.reset()
        bar.total = None if state.warming_up else state.goal
        bar.set_postfix_str(f"step size {state.step_size:.2f}", refresh=False)
        bar.update(done - bar.n)

    return show
