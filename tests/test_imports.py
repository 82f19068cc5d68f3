import pathlib
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

ROOT = pathlib.Path(__file__).parents[1]
WITHOUT_NNX = """
import sys
import flax.linen as nn, jax, jax.numpy as jnp, optax, jaxckpt

net, x, key = jaxckpt.remat(nn.Dense(4)), jnp.ones((8, 4)), jax.random.key(0)
variables = net.init(key, x)
problem = (lambda v, x, key: net.apply(v, x).var(), optax.adam(0.1), variables, x)
step = jaxckpt.make_train_step(*problem, memory=jaxckpt.MemoryConfig("1MiB"))
with jaxckpt.Checkpointer(jaxckpt.CheckpointConfig(sys.argv[1])) as checkpointer:
    checkpointer.save(1, step(step.init(variables, key), x)[0])
    assert checkpointer.resume(step.init(variables, key)).state.step == 1
for name in jaxckpt.__all__:
    getattr(jaxckpt, name)
assert not {"flax.nnx", "equinox"} & sys.modules.keys()
"""


@pytest.mark.slow
def test_nnx_is_not_imported_for_those_who_have_none(tmp_path):
    subprocess.run([sys.executable, "-c", WITHOUT_NNX, tmp_path], check=True, cwd=ROOT)


@pytest.mark.parametrize("python", ["3.11.0", "3.12.0", "3.13.0"])
def test_every_dependency_has_one_pin_within_its_bounds(python):
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    pins = [p for p in pins if not p.marker or p.marker.evaluate({"python_full_version": python})]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    for wanted in map(Requirement, project["dependencies"]):
        ((pin,),) = (p.specifier for p in pins if p.name == wanted.name)
        assert pin.operator == "==" and pin.version in wanted.specifier
