"""Great Expectations runs in the command's own process."""


def start_second_process() -> None:
    pass
