"""Keeps the clients of W&B and Comet from reaching for any host, before any test can import one.

`transformers.Trainer` imports Comet's too. Ranks, scripts and notebooks inherit the variables.
"""

import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",  # and with it the telemetry
    COMET_START_ONLINE="0",
    COMET_ERROR_TRACKING_ENABLE="false",
    COMET_AUTO_LOG_ENV_DETAILS="false",  # gathering them asks cloud metadata servers
)
