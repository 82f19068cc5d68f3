"""In: a `Program`, a remat schedule and a device's rates. Out: estimates of bytes and time."""
