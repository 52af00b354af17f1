//! Runs Rapt's GPU kernels on a CPU and reports their faults.
