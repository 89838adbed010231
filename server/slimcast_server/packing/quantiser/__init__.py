"""One layer onto one grid: bases, OPTQ, rate-distortion rounding and the trellis."""
