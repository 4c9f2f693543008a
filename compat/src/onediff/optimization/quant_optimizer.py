from surestep_onediff.missing import paid_edition_function

quantize_model = paid_edition_function("quantize_model")
quantising = paid_edition_function  # A released name.
