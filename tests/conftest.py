import jax

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 4)
# It spares LLVM's passes, which take a fifth of the tests' time and change no buffer.
jax.config.update("jax_disable_most_optimizations", True)
