# Stop at the first step at which the marker's log-probability increase is within `band`, in nats.
name: lowdose
band: [5, 12]
first_step: 5
gate_max: 18
