//! Expands math functions and conversions into plain arithmetic.
