#!/bin/sh
# A compiler launcher for builds that run only tiny layers. The last -O wins, also over a target's own.
exec "$@" -O0
