"""What the packages `onediff`, `onediffx`, `oneflow` and `nexfort` share."""

from surestep_onediff.installs import refuse_mixed_install

refuse_mixed_install()
