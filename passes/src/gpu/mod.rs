//! From tiles to lanes: choosing layouts, and distributing by them.
