import os


def test_the_monitors_clients_are_offline_in_every_test():
    assert (os.environ["WANDB_MODE"], os.environ["COMET_START_ONLINE"]) == ("offline", "0")
    for name in ("WANDB_ERROR_REPORTING", "COMET_ERROR_TRACKING_ENABLE", "COMET_AUTO_LOG_ENV_DETAILS"):
        assert os.environ[name] == "false"
