# Where Ray finds this file in its home folder, it does not ask the cloud providers which of them it runs on.
provider:
  type: local
