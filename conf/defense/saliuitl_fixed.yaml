# Saliuitl at a stated false-alarm rate, which no attack has tuned.
defaults: [saliuitl, _self_]

false_alarm_rate: 0.02
