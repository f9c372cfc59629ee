#!/usr/bin/env bash
# Sets up a virtual environment and trains kuhn_tiny. Arguments go to `mage-jax train`.

# shellcheck source=launch/lib/setup.sh
source "$(dirname "$0")/lib/setup.sh"

set_up ''
train kuhn_tiny "$@"
