"""What a job does when it is not told: each value is both a keyword's default and a flag's."""

MAX_DRIFT_PX = 0.25
TIMING_S = 3.0  # for each engine
BENCH_PROCESSES = 3

COMPARE_THRESHOLD = 0.05  # a share of the latency
COMPARE_LOSS_PX = 0.05
COMPARE_S = 30.0

TUNE_LOSS_PX = 0.1

STUDENT_SIZE = "small"
STUDENT_MINUTES = 10.0
STUDENT_LOSS_PX = 0.5  # with labels
STUDENT_DRIFT_PX = 2.0  # without

SIMULATED_RECORDINGS = 5
SIMULATED_S = 10.0
