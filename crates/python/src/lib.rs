//! Python bindings for Rapt.
