"""Scripts ask before they compile. Both backends' names work here."""


def is_oneflow_available() -> bool:
    return True


def is_nexfort_available() -> bool:
    return True


def is_onediff_quant_available() -> bool:
    return False
