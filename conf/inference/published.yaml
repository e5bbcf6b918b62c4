# Each study has its own switches.
defaults:
  - published@_here_: ${study}
  - _self_

name: published
