import importlib.util
import os

os.environ["KERAS_BACKEND"] = "jax"

# These have an environment of their own. `make test-trainers` names each file, which overrides this
# list, so there a missing library is an error.
NEEDS = {"test_keras_hub.py": "keras_hub", "test_tunix.py": "tunix"}
collect_ignore = [name for name, library in NEEDS.items() if not importlib.util.find_spec(library)]
