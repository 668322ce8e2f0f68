"""Named compositions of a collector, a credit rule and a loss. Private: import from `etude`."""

from etude.methods.advisers import Epo, Mpo, PlanAndAct, Retroformer
from etude.methods.archer import Archer, DigiQ, OfflineArcher
from etude.methods.base import Method
from etude.methods.clipped import Dapo, DrGrpo, Gigpo, Grpo, Gspo, Loop, Rlft, StarpoS
from etude.methods.device_agents import DigiRl, WebRl
from etude.methods.feedback import M3hf
from etude.methods.horizons import Agile, MemAgent, Tti
from etude.methods.imitation import AgentTuning, Atlas, FireAct, Sft
from etude.methods.learned_rewards import Rlhf, SpaRl
from etude.methods.mistakes import E2cl, Steca
from etude.methods.optima import Dits, Optima
from etude.methods.ppo import Glam, Pag, Poad, Ppo, Starpo, TurnPpo, Twosome
from etude.methods.preferences import Dmpo, Dpo, Eto, Ipr, Kto, MDpo, MKto
from etude.methods.recovery import Backtrack, WebCot
from etude.methods.reinforce import Reinforce, Rloo
from etude.methods.scorers import OutcomeModel, RewardModel, StepModel
from etude.methods.screens import CoSo, IreVla, MetaSpatial
from etude.methods.searching import AgentQ, AgentR, RestMcts
from etude.methods.self_training import AgentEvol, Pae, Paprika, Rest, RestReact, SelfRewarding, Star
from etude.methods.step_rewards import AgentPrm, MuCode, SweetRl, Swirl
from etude.methods.teams import Marft, Marti
from etude.methods.tool_use import Otc, R1Searcher, ReSearch, SearchR1, StratifiedGrpo

METHODS: dict[str, type[Method]] = {
    "reinforce": Reinforce,
    "rloo": Rloo,
    "loop": Loop,
    "grpo": Grpo,
    "dr_grpo": DrGrpo,
    "dapo": Dapo,
    "gspo": Gspo,
    "gigpo": Gigpo,
    "starpo_s": StarpoS,
    "search_r1": SearchR1,
    "r1_searcher": R1Searcher,
    "research": ReSearch,
    "otc": Otc,
    "stratified_grpo": StratifiedGrpo,
    "rlft": Rlft,
    "sft": Sft,
    "fireact": FireAct,
    "agenttuning": AgentTuning,
    "atlas": Atlas,
    "star": Star,
    "rest": Rest,
    "rest_react": RestReact,
    "agentevol": AgentEvol,
    "pae": Pae,
    "paprika": Paprika,
    "self_rewarding": SelfRewarding,
    "dpo": Dpo,
    "kto": Kto,
    "m_dpo": MDpo,
    "m_kto": MKto,
    "eto": Eto,
    "dmpo": Dmpo,
    "ipr": Ipr,
    "agent_r": AgentR,
    "agent_q": AgentQ,
    "steca": Steca,
    "e2cl": E2cl,
    "rest_mcts": RestMcts,
    "archer": Archer,
    "offline_archer": OfflineArcher,
    "ppo": Ppo,
    "turn_ppo": TurnPpo,
    "starpo": Starpo,
    "poad": Poad,
    "glam": Glam,
    "twosome": Twosome,
    "digirl": DigiRl,
    "digi_q": DigiQ,
    "webrl": WebRl,
    "sweet_rl": SweetRl,
    "spa_rl": SpaRl,
    "agent_prm": AgentPrm,
    "pag": Pag,
    "mucode": MuCode,
    "swirl": Swirl,
    "rlhf": Rlhf,
    "reward_model": RewardModel,
    "outcome_model": OutcomeModel,
    "step_model": StepModel,
    "marti": Marti,
    "marft": Marft,
    "optima": Optima,
    "dits": Dits,
    "m3hf": M3hf,
    "epo": Epo,
    "retroformer": Retroformer,
    "memagent": MemAgent,
    "plan_and_act": PlanAndAct,
    "mpo": Mpo,
    "agile": Agile,
    "tti": Tti,
    "backtrack": Backtrack,
    "webcot": WebCot,
    "coso": CoSo,
    "ire_vla": IreVla,
    "metaspatial": MetaSpatial,
}
