"""Plans the steps of a Tunix `PeftTrainer`, and the pass of DPO's reference model.

The trainer gets its steps from `jit_train_and_eval_step`, which binds the model and the optimizer
to them. That method still runs, and our steps are bound to whatever it has bound.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxckpt.errors import ConfigError
from jaxckpt.frameworks import nnx
from jaxckpt.jitting.jitted import Jitted
from jaxckpt.trainers.attachment import Attachment, overriding

_DPO = "tunix.sft.dpo.dpo_trainer"


class TunixAttachment(Attachment):
    """A memory budget on `train`."""

    # Tunix's own training step, which is a new object whenever it has cleared its cache.
    _plain: object = None
    _steps: tuple[Callable[..., Any], Callable[..., Any]]

    def _overrides(self) -> dict[str, Callable[..., Any]]:
        trainer, dpo = self._trainer, sys.modules.get(_DPO)
        jit_steps = functools.partial(self._jit_steps, trainer.jit_train_and_eval_step)
        overrides: dict[str, Callable[..., Any]] = {"jit_train_and_eval_step": jit_steps}
        # A subclass that prepares its own inputs may read the reference's results there.
        is_dpo = dpo and type(trainer)._prepare_inputs is dpo.DPOTrainer._prepare_inputs
        if is_dpo and trainer.ref_model is not None:
            overrides["_prepare_inputs"] = self._with_planned_reference(trainer._prepare_inputs)
        return overrides

    def _forget_steps(self) -> None:
        self._trainer.clear_jit_cache()

    def _jit_steps(
        self, make: Callable[..., Any], skip_jit: bool = False, cache_nnx_graph: bool = False
    ) -> tuple[Callable[..., Any], Callable[..., Any]]:
        if skip_jit:
            raise ConfigError(
                "A memory budget needs a compiled step. Leave out skip_jit=True, or call detach()."
            )
        trainer, (train, evaluate) = self._trainer, make(False, False)
        if train is not self._plain:
            # Like Tunix, donate all but the model, whose arrays another model may share.
            donated = tuple(range(1, len(train.args)))
            self._train = self._jit_training(trainer.create_train_step_fn(), donate_argnums=donated)
            self._eval = self._jit_forward(trainer.create_eval_step_fn())
            others = *train.args, getattr(trainer, "ref_model", None)
            self._plain = train
            self._steps = (
                self._bound(self._train, train.args, others, cached=cache_nnx_graph),
                self._bound(self._eval, evaluate.args, others, cached=cache_nnx_graph),
            )
        return self._steps

    def _bound(
        self, step: Jitted, modules: Sequence[Any], others: Sequence[Any], *, cached: bool
    ) -> Callable[..., Any]:
        """Binds a step to its `modules`, and makes its budget count the arrays of the `others`."""
        own = _variables_in(modules)
        idle = [x for key, x in _variables_in(others).items() if key not in own]
        weight = next(iter(own.values()))
        bound = (nnx().cached_partial if cached else functools.partial)(step, *modules)

        def call(*args: Any, **kwargs: Any) -> Any:
            held = self._held(jax.tree.leaves(idle), beside=jax.tree.leaves(weight)[0])
            return bound(*args, **kwargs, held=held)

        vars(call)["jitted_fn"] = step  # Tunix logs `train_step.func.jitted_fn._cache_size()`.
        return functools.partial(call)

    def _with_planned_reference(self, prepare: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Wraps DPO's `_prepare_inputs`, which would make the reference model's logits whole."""
        trainer = self._trainer

        def reference(model: Any, x: Any) -> Any:
            images = {"images": x.images} if hasattr(x, "images") else {}
            inputs = x.input_ids, x.positions, x.attention_mask, x.logits_to_keep, x.completion_mask
            return sys.modules[_DPO].compute_logps(model, *inputs, **images)[:2]

        step = self._jit_forward(reference)

        def prepared(batch: Any) -> Any:
            with overriding(trainer, _ref_model_exists=False):
                example = prepare(batch)
            others = trainer.model, trainer.optimizer, getattr(trainer, "grad_accumulator", None)
            chosen, rejected = self._bound(step, [trainer.ref_model], others, cached=False)(example)
            return example.replace(ref_chosen_logps=chosen, ref_rejected_logps=rejected)

        return prepared


def _variables_in(modules: Sequence[Any]) -> dict[int, Any]:
    """Returns the NNX variables that hold arrays, by identity."""
    nodes = (x for _, x in nnx().iter_graph(list(modules), graph=True))
    return {id(x): x for x in nodes if isinstance(x, nnx().Variable) and jax.tree.leaves(x)}
