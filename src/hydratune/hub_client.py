"""Settings of the Hugging Face hub's client, which `transformers` and `datasets` share."""

LONGEST_WAIT_SECONDS = 24 * 60 * 60


def cap_hub_timeout() -> None:
    """Mirrors of the hub advise HF_HUB_ETAG_TIMEOUT=1500000000. Past 24 days, httpx2 2.19 fails to connect at all."""
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_SECONDS)
