"""In: a `Program`, a `Recipe` and a device's rates. Out: estimates of bytes and time, by use."""
