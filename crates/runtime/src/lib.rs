//! Opens Pewter's devices and splits a graph over them.
