//! The rapt command.
