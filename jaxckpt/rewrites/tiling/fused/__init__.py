"""Runs attention that was found in a trace on a fused kernel: cuDNN, Tokamax or Splash.

`standard` turns it into one `Problem` for all kernels, or says why no kernel can run it. `checks`
reads each batch's mask at run time, and `fused` switches between the kernel and blocks. `call`
corrects where kernels differ from plain attention, and `mesh` runs them on each device, in one of
the `ways` to divide the work. To add a kernel, subclass `FusedKernel` and list it in `vendors`,
which gives each a `trial`.
"""
