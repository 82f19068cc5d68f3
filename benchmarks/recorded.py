"""The plans and compiled peaks of the benchmark models, against which a change is compared.

python -m benchmarks.recorded [--models gpt,vit] [--write]
"""

import argparse
import hashlib
import json
import pathlib
import time
from typing import Any

import jax

import jaxckpt
from benchmarks import peer
from benchmarks.models import CASES, loss_of

FILE = pathlib.Path(__file__).with_name("plans") / f"jax-{jax.__version__}.json"
# Budgets, as shares of the plain step's temporaries. Nothing fits 0, which gives the floor.
SHARES = (0.7, 0.35, 0.0)
TEMPORARIES = ("activations", "gradients", "padding")


def plans_of(name: str) -> list[dict[str, Any]]:
    case = CASES[name]
    batch = jax.eval_shape(case.batch)
    variables = jax.eval_shape(case.model.init, jax.random.key(0), batch)

    def planned(budget: int) -> dict[str, Any]:
        problem = (loss_of(case.model), peer.OPTIMIZER, variables, batch)
        try:
            plan = jaxckpt.make_train_step(*problem, memory=jaxckpt.MemoryConfig(budget)).plan
        except jaxckpt.BudgetError as error:
            return {"budget": budget, "peak": error.minimum_bytes}
        decisions = json.dumps(json.loads(plan.to_json())["gradients"])
        return {
            "budget": budget,
            "peak": plan.peak_bytes,
            "temporaries": sum(plan.breakdown[use] for use in TEMPORARIES),
            "microbatch": plan.settings.max_batch_size,
            "decisions": hashlib.sha256(decisions.encode()).hexdigest()[:12],
            "extra_time": round(plan.extra_time, 4),
            "compiles": plan.compiles,
        }

    plain = planned(0)
    spared = (int(plain["temporaries"] * (1 - share)) for share in SHARES)
    return [plain, *(planned(plain["peak"] - size) for size in spared)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default=",".join(CASES))
    parser.add_argument("--write", action="store_true", help="record these plans")
    arguments = parser.parse_args()
    recorded = json.loads(FILE.read_text()) if FILE.exists() else {}
    for name in arguments.models.split(","):
        start, plans = time.process_time(), plans_of(name)
        changed = [plan for plan in plans if plan not in recorded.get(name, ())]
        print(f"{name}: {time.process_time() - start:.0f} CPU s, {len(changed)} changed")
        print(*changed, sep="\n", flush=True)
        recorded[name] = plans
    if arguments.write:
        FILE.write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    main()
