"""Answers that outlive their generator, and that run on other generators' engines.

answers.py  all the answers that one generator has a part in
calls.py    one turn's tokens, which any engine can continue
pieces.py   those tokens as bytes, and put together again
owned.py    a group whose episodes run here
guests.py   turns that run here for other generators' groups
saving.py   sending new tokens to the controller, and reading them back

    owner                      controller                    host
      |------ SaveTokens --------->|<------- SaveTokens --------|   each heartbeat
      |<------ Move ---------------|                            |   or `Generate.away`
      |------ SampleTurn --------->|-------- SampleTurn ------->|
      |<------ Sampled ------------|<-------- Sampled ----------|   when it ends, or on `Revoke`
      |<------ HostLost -----------|                            x
      |------ ReadTokens --------->|                                also when a group gets a new owner

schedule/hosting.py decides where each answer runs.
"""
